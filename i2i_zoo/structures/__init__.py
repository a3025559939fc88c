"""Plain typed data that the models and the data sets share."""
