"""Matrix products with weights in any stored form. Operations come in through `projection`."""
