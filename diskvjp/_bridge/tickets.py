"""Tickets, by which a backward sweep finds the run of its forward sweep.

A ticket is three words for each lane of a `vmap`: the store's id, the run's number and the lane.
It travels with the pullback's other residuals, so it shows if their lanes were cut or reordered.
"""

import math

import numpy as np

TICKET_WORDS = 3

NO_RUN = np.array([0, 1, 0], np.uint32)
"""For a backward sweep that no forward sweep came before. It records for itself."""


def issue(store_id: int, run_number: int, lanes: tuple[int, ...]) -> np.ndarray:
    ticket = np.empty((*lanes, TICKET_WORDS), np.uint32)
    ticket[..., 0], ticket[..., 1] = store_id, run_number
    ticket[..., 2] = np.arange(math.prod(lanes)).reshape(lanes)
    return ticket


def live_lanes(ticket: np.ndarray) -> np.ndarray:
    """Under `vmap`, lanes that took another branch of a `cond` have zeros, or that one's ticket."""
    return np.asarray(ticket.any(axis=-1))


def names_a_store(ticket: np.ndarray) -> bool:
    return bool(ticket[..., 0].any())


def named_run(ticket: np.ndarray, lanes: tuple[int, ...]) -> tuple[int, int] | None:
    """Return the store's id and the run's number, if every live lane is where it was issued."""
    live = live_lanes(ticket)
    if live.shape != lanes or not live.any():
        return None
    store_id, run_number, _ = map(int, ticket[live][0])
    in_place = np.array_equal(ticket[live], issue(store_id, run_number, lanes)[live])
    return (store_id, run_number) if in_place and store_id else None
