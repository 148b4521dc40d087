"""Action priors: fitting, saving and exploring with them."""
