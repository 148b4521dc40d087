"""Augmentations. `spec` describes and checks them without torch; `pipeline.Augment` runs a list of them."""
