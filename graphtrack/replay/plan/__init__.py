"""`ReplayPlan`: how it is derived from a trace, and the function that is generated from it."""
