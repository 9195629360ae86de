"""The bodies of the server's requests and answers. The server publishes them at /openapi.json."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictInt, StrictStr

from funnel_bo._support.policies import POLICIES

Source = StrictInt | StrictStr
Descriptor = list[float | None]
Rows = list[tuple[Source, Descriptor]]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Ticket(BaseModel):
    id: StrictInt
    source: Source
    descriptor: list[float]


class Ask(_Request):
    candidates: Rows | None = Field(None, description="[source, descriptor] pairs. Give these or a table.")
    table: str | None = Field(None, description="The name of a table that was PUT.")
    q: StrictInt = Field(1, description="How many tickets are wanted.")
    policy: Literal[POLICIES] = "thompson"  # type: ignore[valid-type]
    max_family_size: StrictInt | None = Field(None, description="The most tickets for one source, pending included.")
    minimum_samples: StrictInt = 64
    estimates: list[float] | None = Field(None, description="A guess at each row's energy, up to a constant.")


class Tell(_Request):
    descriptor: Descriptor
    energy: float | None = Field(description="null if the replica failed.")
    payload: JsonValue = Field(None, description="Kept with the lowest energy at this morphology.")
    ticket: StrictInt | Ticket | None = Field(None, description="The ticket that this closes, or its id.")
    estimate: float = 0.0
    key: str | None = Field(None, description="Without a ticket, a name by which a repeat of this request is known.")


class Cancel(_Request):
    ticket: StrictInt | Ticket


class Table(_Request):
    candidates: Rows


class Predict(_Request):
    descriptors: list[list[float]]
    estimates: list[float] | None = None


class Tickets(BaseModel):
    tickets: list[Ticket]


class Told(BaseModel):
    changed: bool = Field(description="Whether the landing was new or lower.")


class Cancelled(BaseModel):
    cancelled: bool = Field(description="Whether the ticket was still pending.")


class Stored(BaseModel):
    rows: int


class Prediction(BaseModel):
    mean: list[float]
    std: list[float]


class Landing(BaseModel):
    descriptor: list[float]
    energy: float
    payload: JsonValue
    visits: int
    estimate: float


class Landings(BaseModel):
    landings: list[Landing]


class Status(BaseModel):
    morphologies: int
    pending: int
    dropped: int
    version: int
    best: Landing | None


class Refusal(BaseModel):
    error: str
