"""The text and JSON formats of Flux's RFCs. Nothing here imports the rest of the package."""
