"""How good each kind of path between two GPUs is. Any fabric link outweighs many of PCIe."""

PCIE = {"SYS": 1, "SOC": 1, "NODE": 2, "PHB": 3, "PXB": 4, "PIX": 5}  # by nvidia-smi's names for them
SAME_CARD = 5000
ONE_ROOT_COMPLEX = 40  # the weight that AMD's driver gives two PCIe hops of 20 each


def fabric(megabytes_a_second: int = 0) -> int:
    """NVLink or xGMI."""
    return 100 + min(megabytes_a_second // 1000, 1900)
