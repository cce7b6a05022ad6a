"""The job's section `preference`."""

from typing import Annotated

from pydantic import PositiveFloat

from raytrain.job.keys import Trait
from raytrain.job.section import Section


class Preference(Section):
    beta: Annotated[PositiveFloat, Trait.SAME_CORPUS] = 0.1
    """DPO's beta. The higher it is, the closer the model stays to the one that it started from."""
