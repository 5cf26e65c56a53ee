"""The reader and the writer for torch.distributed.checkpoint."""
