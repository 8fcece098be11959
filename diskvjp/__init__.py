"""Differentiate JAX loops too long for memory by keeping their residuals in a store."""

from ._errors import StoreError, StoreWarning

__version__ = "0.1.0"

__all__ = ["StoreError", "StoreWarning"]
