"""The methods that clients call, with the types of their parameters and results."""
