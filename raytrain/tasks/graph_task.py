"""A task whose encoder can be exported as an ONNX graph, which then takes its place in the task's model."""

from abc import abstractmethod
from pathlib import Path

from torch import nn

from raytrain.tasks.base_models import EncoderModel
from raytrain.tasks.contract import LabelsT, RowT, Task


class GraphTask(Task[RowT, LabelsT]):
    """These methods are called on a trained model's task, whose `model.name` is the export."""

    @abstractmethod
    def graph_network(self, labels: LabelsT) -> nn.Module:
        """Loads what the graph computes. It is called as transformers' models are, and has their `base_model`."""

    @abstractmethod
    def model_around_graph(self, labels: LabelsT) -> EncoderModel:
        """Builds the model from an ONNX export. The weights that the graph holds stay on the meta device."""

    def drop_graph_weights(self, folder: Path) -> None:
        """Takes the weights that the graph holds out of what `export` wrote."""
        for file in folder.glob("model*.safetensors*"):
            file.unlink()

    def graph_inputs(self) -> str:
        """Python for the model card, which sets `texts` to what the tokenizer is given."""
        return 'texts = ["Your text.", "Another."]'

    @abstractmethod
    def graph_answer(self, labels: LabelsT) -> tuple[str, str]:
        """For the model card: Python that sets `prediction` from the graph's `outputs`, and a remark on it."""
