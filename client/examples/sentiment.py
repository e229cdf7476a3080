"""Label texts with one of a fixed set of choices, many at a time."""

from typing import Literal

import jackstay

Sentiment = Literal["positive", "negative"]

REVIEWS = [
    "The best kettle I have ever owned. I love it.",
    "It broke on the second day and nobody answers my emails.",
    "Wonderful sound, and the battery lasts all week.",
]

with jackstay.Client() as client:
    prompts = [f"Review: {review}\nWhat is the sentiment?" for review in REVIEWS]
    # A small model does better when its answer has been begun for it.
    labels = client.generate_many(prompts, Sentiment, reply_prefix="The sentiment is:\n")

for label, review in zip(labels, REVIEWS, strict=True):
    print(f"{label}: {review}")
