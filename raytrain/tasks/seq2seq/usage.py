"""The lines that load a seq2seq export."""

from raytrain.tasks.contract import Card
from raytrain.tasks.seq2seq.vocabulary import TARGET_FOLDER

_FROM_TRANSFORMERS = """
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

model = AutoModelForSeq2SeqLM.from_pretrained(folder)"""
_FROM_ITS_FILE = """
import runpy

from transformers import AutoTokenizer

model = runpy.run_path(f"{folder}/lstm.py")["Lstm"].from_pretrained(folder)"""
_LSTM_REMARK = "transformers has no such LSTM, so its code lies beside the weights. It needs torch and safetensors."


def card_of(prefix: str, *, is_lstm: bool, has_two_sides: bool) -> Card:
    decoder = f'AutoTokenizer.from_pretrained(f"{{folder}}/{TARGET_FOLDER}")' if has_two_sides else "tokenizer"
    code = f"""{_FROM_ITS_FILE if is_lstm else _FROM_TRANSFORMERS}
tokenizer = AutoTokenizer.from_pretrained(folder)
source = tokenizer({f"{prefix!r} + " if prefix else ""}text, return_tensors="pt")
generated = model.generate(input_ids=source.input_ids, attention_mask=source.attention_mask)
prediction = {decoder}.decode(generated[0], skip_special_tokens=True)
"""
    return Card("pytorch" if is_lstm else "transformers", "text-generation", code, _LSTM_REMARK * is_lstm)
