"""An LSTM encoder and decoder with attention.

An export carries this file as `lstm.py`, since transformers has no such model. It needs only torch and safetensors:

    model = Lstm.from_pretrained(folder)
    token_ids = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"))
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

State = tuple[Tensor, Tensor]


class Encoder(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        width = config.width
        self.embedding = nn.Embedding(config.vocab_size, width)
        # Two stacks, as torch's bidirectional one would read the padding first, or need the lengths on the host.
        self.rightward = _stack(config, config.encoder_layers)
        self.leftward = _stack(config, config.encoder_layers)
        self.projection = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, token_ids: Tensor, real: Tensor) -> Any:
        embedded = self.dropout(self.embedding(token_ids))
        positions = torch.arange(real.shape[1], device=real.device)
        mirror = torch.where(real, real.sum(1, keepdim=True) - 1 - positions, positions)[..., None].expand_as(embedded)
        leftward = self.leftward(embedded.gather(1, mirror))[0].gather(1, mirror)
        return self.projection(torch.cat([self.rightward(embedded)[0], leftward], dim=-1))


class Decoder(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        width = config.width
        self.embedding = nn.Embedding(config.decoder_vocab_size, width)
        self.opening = nn.Linear(width, width)
        self.stack = _stack(config, config.decoder_layers)
        self.query = nn.Linear(width, width, bias=False)
        self.combination = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, token_ids: Tensor, memory: Tensor, real: Tensor, state: State | None) -> tuple[Tensor, State]:
        embedded = self.dropout(self.embedding(token_ids))
        if state is None:
            summary = self.opening((memory * real[..., None]).sum(1) / real.sum(1, keepdim=True)).tanh()
            hidden = summary.to(embedded.dtype).expand(self.stack.num_layers, -1, -1).contiguous()
            state = hidden, torch.zeros_like(hidden)
        states, after = self.stack(embedded, state)
        scores = self.query(states) @ memory.mT * memory.shape[-1] ** -0.5  # Unscaled, the softmax soon saturates.
        attention = scores.masked_fill(~real[:, None], -torch.inf).softmax(-1)
        return self.dropout(self.combination(torch.cat([states, attention @ memory], dim=-1)).tanh()), after


def _stack(config: SimpleNamespace, layers: int) -> nn.LSTM:
    return nn.LSTM(config.width, config.width, layers, batch_first=True, dropout=config.dropout * (layers > 1))


class Lstm(nn.Module):
    """Its methods are named and called as those of a Hugging Face encoder-decoder."""

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = SimpleNamespace(**config)
        self.encoder = Encoder(self.config)
        self.decoder = Decoder(self.config)
        self.lm_head = nn.Linear(self.config.width, self.config.decoder_vocab_size)

    @classmethod
    def from_pretrained(cls, folder: str | Path) -> "Lstm":
        model = cls(**json.loads(Path(folder, "config.json").read_bytes()))
        model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return model.eval()

    def save_pretrained(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(vars(self.config), indent=2))
        save_file(self.state_dict(), folder / "model.safetensors")
        shutil.copyfile(__file__, folder / "lstm.py")

    def get_encoder(self) -> nn.Module:
        return self.encoder

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor, **_: Any) -> Any:
        real = attention_mask.bool()
        states, _state = self.decoder(decoder_input_ids, self.encoder(input_ids, real), real, None)
        return SimpleNamespace(logits=self.lm_head(states))

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor, synced_gpus: bool = False, **settings: Any) -> Tensor:
        """Beam search, which with one beam is greedy. A row is its start token, its output, then end tokens."""
        config = SimpleNamespace(**vars(self.config) | settings)
        rows, beams, end, device = len(input_ids), config.num_beams, config.eos_token_id, input_ids.device
        memory = self.encoder(input_ids, attention_mask.bool()).repeat_interleave(beams, 0)
        real = attention_mask.bool().repeat_interleave(beams, 0)
        tokens = torch.full((rows * beams, 1), config.decoder_start_token_id, device=device)
        scores = torch.full((rows, beams), -torch.inf, device=device)
        scores[:, 0] = 0
        lengths, ended = torch.zeros(rows * beams, device=device), torch.zeros_like(real[:, 0])
        only_end = torch.where(torch.arange(config.decoder_vocab_size, device=device) == end, 0, -torch.inf)
        firsts, state = torch.arange(rows, device=device)[:, None] * beams, None
        for _ in range(config.max_length - 1):
            states, state = self.decoder(tokens[:, -1:], memory, real, state)
            chances = torch.where(ended[:, None], only_end, self.lm_head(states)[:, 0].float().log_softmax(-1))
            scores, best = (scores.view(-1, 1) + chances).view(rows, -1).topk(beams)
            parents, chosen = (firsts + best // len(only_end)).flatten(), (best % len(only_end)).flatten()
            tokens = torch.cat([tokens[parents], chosen[:, None]], dim=1)
            lengths, ended = lengths[parents] + ~ended[parents], chosen == end
            state = state[0][:, parents], state[1][:, parents]
            if not synced_gpus and ended.all():  # Workers that share the weights must all take as many steps.
                break
        return tokens[firsts[:, 0] + (scores / lengths.view(rows, beams) ** config.length_penalty).argmax(1)]
