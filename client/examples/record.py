"""Extract a Pydantic record from a sentence."""

from enum import StrEnum

from pydantic import BaseModel, Field

import jackstay


class Body(StrEnum):
    HATCHBACK = "hatchback"
    ESTATE = "estate"
    VAN = "van"


class Car(BaseModel):
    make: str = Field(max_length=30)
    year: int = Field(ge=1900, le=2100)
    body: Body


ADVERT = "For sale: a red 2014 Volvo estate, one careful owner."

with jackstay.Client() as client:
    car = client.generate(f"{ADVERT}\nDescribe the car as JSON.", Car)

print(car.model_dump_json())
