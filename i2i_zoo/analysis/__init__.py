"""Looking into models and runs: their cost, what they attend to, and how they compare."""
