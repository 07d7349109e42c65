"""Writes made-up conversations of many lengths, with and without a system turn, as JSON Lines."""

import argparse
import json
import random
from pathlib import Path

GOODS = ["apples", "crêpes", "bolts", "tickets", "notebooks", "lanterns"]
RULES = ["You keep a shop's books.", "Answer briefly.\nShow each sum."]


def conversation(rng: random.Random) -> list[dict[str, str]]:
    turns = [("system", rng.choice(RULES))] if rng.random() < 0.5 else []
    total = 0
    for _ in range(rng.randint(1, 4)):
        goods, count, price = rng.choice(GOODS), rng.randint(2, 9), rng.randint(2, 30)
        total += count * price
        answer = f"Noted: {count} x {price} = {count * price} for {goods}.\n\nTotal: €{total}"
        turns += [("user", f"Add {count} {goods} at €{price} each."), ("assistant", answer)]
    return [{"role": role, "content": content} for role, content in turns]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("count", type=int, help="of conversations, and their seed")
    arguments = parser.parse_args()
    rng = random.Random(arguments.count)
    records = [{"messages": conversation(rng)} for _ in range(arguments.count)]
    arguments.file.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
