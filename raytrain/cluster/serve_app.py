"""A model as an application of Ray Serve, which then routes to its replicas and scales them."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI
from ray import serve

from raytrain.cluster.model_pool import place_beside_others
from raytrain.cluster.placement import Placement, worker_range
from raytrain.data.inputs import Line
from raytrain.inference.predictor import Trained
from raytrain.inference.replica import Answers, Replica, batches_at_a_time
from raytrain.inference.web import Backend, Limits, build_app

Application = serve.Application
_MOST_REPLICAS = 8
_REQUESTS_PER_REPLICA = 8
"""Serve adds replicas once each has more than this under way."""
_MOST_REQUESTS = 64


def application(trained: Trained, limits: Limits) -> Application:
    placement, (least, most) = place_beside_others(trained), worker_range(trained.task.job)

    @serve.ingress()
    class Model(_ServedModel):
        pass

    deployment = serve.deployment(
        autoscaling_config={
            "min_replicas": least,
            "max_replicas": most or _MOST_REPLICAS,
            "target_ongoing_requests": _REQUESTS_PER_REPLICA,
        },
        max_ongoing_requests=_MOST_REQUESTS,
        ray_actor_options=placement.options,
    )(Model)
    return deployment.bind(trained, placement, limits)


class _ServedModel:
    def __init__(self, trained: Trained, placement: Placement, limits: Limits) -> None:
        self._trained, self._limits = trained, limits
        self._replica = Replica(trained, on_gpu=placement.on_gpu, threads=placement.threads)
        self._threads = ThreadPoolExecutor(batches_at_a_time(trained), "predict")

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Serve has metrics of its own, for all replicas together."""
        backend = Backend(self._predict, 1, lambda: 1, logging.getLogger("ray.serve").warning)
        return build_app(self._trained, backend, self._limits, with_metrics=False)

    async def _predict(self, lines: list[Line]) -> Answers:
        return await asyncio.wrap_future(self._threads.submit(self._replica.predict, lines))
