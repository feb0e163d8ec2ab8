"""The settings: their schema, how they are loaded, and the rules that a layout must meet. Free of torch."""
