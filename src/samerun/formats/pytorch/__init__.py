"""torch.save in its containers, and the tensors that PyTorch pickles."""
