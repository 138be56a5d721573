"""The skills that order.yaml chains. Run it with `python shop.py`."""

from typing import TypedDict
from uuid import uuid4

from agent_reach_sdk import Agent, ReachError

PRICES = {"teapot": 2400, "kettle": 3900}  # in cents
stock = {"teapot": 5, "kettle": 2}
charges: dict[str, int] = {}

shop = Agent(agent_id="shop")


# A return hint declares the output, so that its fields map to later steps by themselves.
class Stock(TypedDict):
    available: int


class Quote(TypedDict):
    cents: int


class Charge(TypedDict):
    charge_id: str


@shop.skill("shop.check_stock", scope="read_only")
def check_stock(product: str) -> Stock:
    """Count the units of a product that are in stock."""
    return {"available": stock.get(product, 0)}


@shop.skill("shop.quote", scope="read_only")
def quote(product: str, units: int) -> Quote:
    """Price an order."""
    return {"cents": PRICES[product] * units}


@shop.skill("shop.reserve", compensate="shop.release")
def reserve(product: str, units: int) -> None:
    """Set units of a product aside."""
    stock[product] -= units


@shop.skill("shop.release")
def release(product: str, units: int) -> None:
    """Put reserved units back."""
    stock[product] += units


@shop.skill("shop.charge", compensate="shop.refund", require_permission=True)
def charge(cents: int) -> Charge:
    """Charge the customer's card."""
    charges[charge_id := uuid4().hex[:8]] = cents
    return {"charge_id": charge_id}


@shop.skill("shop.refund", idempotent=True)
def refund(charge_id: str) -> None:
    """Pay a charge back."""
    charges.pop(charge_id, None)


@shop.skill("shop.ship")
def ship(city: str) -> None:
    """Book a courier."""
    if city == "Atlantis":
        raise ReachError("NO_COURIER", f"nobody delivers to {city}")


if __name__ == "__main__":
    shop.connect()
    shop.register()
    print("shop is ready", flush=True)
    shop.serve()
