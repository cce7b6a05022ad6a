"""Using a trained model: opening it, predicting with it and scoring it. Nothing here knows Ray."""
