"""The settings: their classes, and the YAML file that holds them."""
