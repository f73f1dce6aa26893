"""The devices that a model runs on: which there are, their memory, and the way to them."""
