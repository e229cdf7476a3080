"""Label texts with one of a fixed set of choices, many at a time."""

from typing import Literal

import jackstay

Sentiment = Literal["positive", "negative", "neutral"]

REVIEWS = [
    "The best kettle I have ever owned. I love it.",
    "It broke on the second day and nobody answers my emails.",
    "Wonderful sound, and the battery lasts all week.",
]

with jackstay.Client() as client:
    prompts = [f"Review: {text}\nIs this review positive, negative or neutral?" for text in REVIEWS]
    for review, label in zip(REVIEWS, client.generate_many(prompts, Sentiment), strict=True):
        print(f"{label}: {review}")
