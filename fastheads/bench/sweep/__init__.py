"""Times random calls, through every interface, beside torchvision or eager PyTorch."""
