"""Writes the synthetic messages beside this file. Every person and company in them is made up.

The three splits share no person, company, city or product, so a model must read the context to score.
"""

import csv
import json
from collections.abc import Callable
from pathlib import Path
from random import Random

ROWS = {"train": 1600, "validation": 150, "test": 200}
WRONG_LABELS = 0.03
WORDS = {
    "first": "Amara Bruno Chiara Dmitri Elif Farid Greta Hiro Ines Jonas Keiko Luis Mira Nils Olga Pavel Quinn "
    "Rosa Samir Tessa Umar Vera Wen Ximena Yusuf Zofia Anders Bea Colm Dalia Emeka Freya Goran Hana Ivo Jill "
    "Kofi Lena Mateo Noor Oscar Priya Ravi Sanna Tomas",
    "last": "Abbott Baptiste Castillo Dunmore Eklund Ferraro Gallo Haddad Ivanov Jansen Kowal Lindqvist Moreau "
    "Nakamura Okafor Petrov Quiroga Rahman Silva Tanaka Ulrich Varga Whitlock Yilmaz Zeller Achebe Brandt "
    "Chowdhury Delgado Engel Fontaine Gupta Holm Iqbal Jovanovic",
    "brand": "Alderway Brightfen Copperlark Dunefield Emberly Foxmere Glenvale Harrowby Ironquill Juniperon "
    "Kestrelia Larkmoor Mossgate Northwick Oakhollow Pinecrest Quillon Redmarsh Stonebrook Thornby Umberline "
    "Valewood Wrenfield Yarrowby Zephyra Ashgrove Bluecairn Cindermill Driftwell Elmstead",
    "city": "Lisbon,Oslo,Nairobi,Osaka,Lima,Porto,Dublin,Krakow,Seville,Toronto,Denver,Perth,Accra,Hanoi,Bergen,"
    "Turin,Lyon,Ghent,Quito,Leeds,Austin,Tallinn,Mumbai,Cairo,Zagreb,Buenos Aires,Cape Town,New Orleans,"
    "San Diego,Kuala Lumpur,Tel Aviv,Munich,Vienna,Bogota,Manila,Glasgow,Riga,Seoul,Tunis,Calgary",
    "product": "desk lamp,standing desk,label printer,coffee grinder,office chair,barcode scanner,water filter,"
    "air purifier,paper shredder,whiteboard,projector,headset,keyboard,space heater,filing cabinet,router,"
    "webcam,microwave,tool chest,ladder,dishwasher,monitor arm,card reader,safe,kettle,floor fan,bookshelf,"
    "laminator,pallet jack,security camera,vacuum cleaner,freezer,drill,tripod,speaker",
}
TRADES = ["Labs", "Logistics", "Foods", "Systems", "Partners", "Ltd", "Media", "Supply", "", "", ""]
MONTHS = "January February March April May June July August September October November December".split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
OPENINGS = ["", "", "", "Hello, ", "Hi team, ", "Good morning, ", "Quick note: ", "One more thing: "]
ENDINGS = ["", "", "", " Thanks!", " Please confirm.", " Let me know.", " Sorry for the short notice."]
REPLIES = {
    "order": ["We will ship it this week.", "Here is our best price."],
    "complaint": ["We are very sorry about that.", "We will put it right at once."],
    "meeting": ["It is in my calendar.", "Gladly, see you there."],
}
MESSAGES = [  # Seven of each topic, in that order.
    "{person} at {company} wants a new {product} by {date}.",
    "please send one {product} to our {city} office.",
    "can {company} get a quote for the {product}?",
    "we would like to buy the {product} that {person} recommended.",
    "add another {product} to the {company} order and ship it to {city} on {date}.",
    "is the {product} in stock? {person} needs two in {city}.",
    "we want to place the same order as last time.",
    "the {product} delivered on {date} arrived broken.",
    "{person} from {company} says the {product} stopped working.",
    "our {city} branch has been waiting since {date} and nobody answers.",
    "{company} was charged twice for one {product}, and {person} wants a refund.",
    "you shipped the wrong {product} to {person} in {city}.",
    "I am unhappy with how {person} handled the {company} account.",
    "the parcel was damaged again, which is not acceptable.",
    "could {person} meet us in {city} on {date}?",
    "let us move the call with {company} to {date}.",
    "{person} is flying to {city} to visit {company}, so book a room.",
    "set up a demo of the {product} with {person} for {date}.",
    "the workshop at {company} in {city} starts on {date}; will you join?",
    "invite {person} to the review with the {company} board.",
    "are you free for a short call sometime soon?",
]


def pool(kind: str, split: str) -> list[str]:
    words = WORDS[kind].split("," if "," in WORDS[kind] else " ")
    return [word for index, word in enumerate(words) if {0: "test", 1: "validation"}.get(index % 6, "train") == split]


def compose(random: Random, split: str) -> tuple[str, str, dict[str, list[str]]]:
    """A text, its topic and its entities."""

    def draw(kind: str) -> str:
        return random.choice(pool(kind, split))

    day, month = random.randint(1, 28), random.choice(MONTHS)
    values = {
        "person": draw("first") + (f" {draw('last')}" if random.random() < 0.7 else ""),
        "company": f"{draw('brand')} {random.choice(TRADES)}".strip(),
        "city": draw("city"),
        "product": draw("product"),
        "date": random.choice([f"{day} {month}", f"{month} {day}", random.choice(DAYS)]),
    }
    template = random.choice(MESSAGES)
    text = random.choice(OPENINGS) + template.format(**values) + random.choice(ENDINGS)
    entities = {kind: [value] if f"{{{kind}}}" in template else [] for kind, value in values.items()}
    topic = list(REPLIES)[MESSAGES.index(template) * len(REPLIES) // len(MESSAGES)]
    return text[0].upper() + text[1:], topic, entities


def for_extraction(random: Random, split: str) -> dict[str, object]:
    text, _, entities = compose(random, split)
    return {"input": text, "output": {"entities": entities}}


def for_the_other_tasks(random: Random, split: str) -> dict[str, object]:
    text, topic, entities = compose(random, split)
    topics = random.sample(list(REPLIES), len(REPLIES))
    choices = [random.choice(REPLIES[each]) for each in topics]
    details = sum(map(len, entities.values()))
    summary = f"{topic}: {', '.join(value for values in entities.values() for value in values)}"
    answers = {"label": topic, "details": details, "choices": choices, "reply": topics.index(topic), "summary": summary}
    return {"text": text, **answers}


def for_preference(random: Random, split: str) -> dict[str, object]:
    text, topic, _ = compose(random, split)
    other = random.choice([each for each in REPLIES if each != topic])
    return {"prompt": text, "chosen": random.choice(REPLIES[topic]), "rejected": random.choice(REPLIES[other])}


def write(folder: Path, make: Callable[[Random, str], dict[str, object]], share: float) -> None:
    seen = set()
    folder.mkdir(exist_ok=True)
    for split, count in ROWS.items():
        random = Random(split)
        lines: list[str] = []
        while len(lines) < count * share:
            row = make(random, split)
            if (text := next(iter(row.values()))) not in seen:
                seen.add(text)
                lines.append(json.dumps(row) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def write_tickets(path: Path, rows: int) -> None:
    """The tutorial's table. As in real data, a few labels are wrong."""
    random = Random("tickets")
    topics: dict[str, str] = {}
    while len(topics) < rows:
        text, topic, _ = compose(random, "train")
        is_wrong = random.random() < WRONG_LABELS
        topics[text] = random.choice([each for each in REPLIES if each != topic]) if is_wrong else topic
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("message", "category"), *topics.items()])


if __name__ == "__main__":
    write(Path(__file__).parent, for_extraction, 1)
    write(Path(__file__).parent / "topics", for_the_other_tasks, 0.4)
    write(Path(__file__).parent / "replies", for_preference, 0.2)
    write_tickets(Path(__file__).parent / "tickets.csv", 800)
