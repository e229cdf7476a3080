"""Ask several questions about one text in parallel. The server computes the text once."""

import jackstay
from jackstay import assistant, select, user

LISTING = (
    "A bright flat on the third floor, five minutes on foot from the station. It has two bedrooms, "
    "a new kitchen and a balcony that faces south. The building has no lift and no parking. "
    "Cats and dogs are welcome. The rent covers heating and water, and it is free from May."
)


@jackstay.function
def checklist(s: jackstay.State, listing: str, features: list[str]) -> list[jackstay.State]:
    s += user(f"Read this listing.\n\n{listing}")
    s += assistant("I have read it.")
    branches = s.fork(len(features))
    for branch, feature in zip(branches, features, strict=True):
        branch += user(f"Does the flat have {feature}?")
        branch += assistant(select("answer", ["Yes", "No"]))
    return branches


FEATURES = ["a balcony", "a lift", "two bedrooms", "parking"]

for feature, branch in zip(FEATURES, checklist.run(LISTING, FEATURES).ret_value, strict=True):
    reply = branch.reply("answer")
    cached = f"{reply.num_cached_tokens} of {reply.num_input_tokens} tokens cached"
    print(f"{feature}: {reply.value} ({cached})")
