"""The backend of `torch.compile`: runs each of Dynamo's graphs as pieces in the runtime, and the rest in PyTorch."""
