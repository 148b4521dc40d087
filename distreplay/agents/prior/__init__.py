"""Action priors: fitting, saving and sampling from them."""
