"""Fine-tunes a pretrained text encoder with LoRA, on the notes of four clinics.

pip install ".[hub]"
python examples/lora_text.py                        # downloads 90 MB
python examples/lora_text.py --preset=my_bert/ --data=notes.csv

--data is a table with the columns clinic, note and label. The made-up one asks what
part of the body a note is about. Its held-out notes have words that no clinic has.
"""

import argparse

import keras
import keras_hub
import pandas as pd

import tffrun

WORDS = {
    "chest": "heart, lungs, ribs, breathing, cough, pulse, wheezing, breastbone",
    "head": "forehead, eyes, ears, scalp, jaw, headache, migraine, skull",
    "legs": "knee, ankle, thigh, foot, toes, heel, calf, shin",
}
FORMS = [
    "Worried about the {}.",
    "Came in because of the {}.",
    "{}: worse since Monday.",
]


def made_up_notes():
    notes = pd.DataFrame(
        {
            "clinic": "abcd"[(place + turn) % 4],
            "note": form.format(word),
            "label": label,
        }
        | {"is_new": place >= 6}
        for label, words in WORDS.items()
        for place, word in enumerate(words.split(", "))
        for turn, form in enumerate(FORMS)
    )
    is_new = notes.pop("is_new")
    return {"data": notes[~is_new], "eval_data": notes[is_new]}


def build(input_shape, outputs):
    """The model's own preprocessor turns the notes into tokens, as it does in `fit`."""
    model = keras_hub.models.TextClassifier.from_preset(
        arguments.preset, num_classes=outputs
    )
    model.preprocessor.sequence_length = arguments.sequence_length
    model.backbone.enable_lora(rank=4)  # This freezes the encoder's own weights.
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawTextHelpFormatter
)
parser.add_argument("--preset", default="hf://sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--data")
parser.add_argument("--sequence_length", type=int, default=16)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--workers")
parser.add_argument("--out", default="runs/lora")
arguments = parser.parse_args()

workers = arguments.workers
with tffrun.connect(workers) if workers else tffrun.local() as cluster:
    sent = []
    result = tffrun.train(
        **{"data": arguments.data} if arguments.data else made_up_notes(),
        client_column="clinic",
        model=build,
        client_optimizer="adam",
        client_lr=0.003,
        batch_size=8,
        rounds=arguments.rounds,
        on_round=lambda row: sent.append(cluster.timings()[-1].bytes_sent),
        out=arguments.out,
    )

print(result)
size = 4 * result.model.count_params()
print(
    f"The model has {size / 1e6:.1f} MB. A round sent {max(sent[1:-1]) / 1e6:.2f} MB."
)
