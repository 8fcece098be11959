"""Lowers one step: takes it apart, and puts the parts into a form that XLA runs well."""
