"""What the models, fits and batches of linear and generalized mixed models share."""
