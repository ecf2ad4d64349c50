"""What the better-known Xids mean, in a few words."""

_TEXTS = {
    (8,): "the GPU stopped processing",
    (11, 12, 25, 32): "a command stream was invalid or damaged",
    (13, 69): "a kernel raised an exception",
    (31,): "a kernel used a bad memory address",
    (43,): "a program's fault stopped its work on the GPU",
    (45,): "the driver cleaned up after a killed program or an earlier error",
    (46,): "the GPU timed out",
    (48,): "an uncorrected ECC error",
    (61, 62): "an internal controller stopped",
    (63,): "a faulty row or page of memory was marked for replacement",
    (64,): "a faulty row or page of memory could not be replaced",
    (68,): "the video decoder raised an exception",
    (74, 136, *range(144, 151), 155): "an NVLink error",
    (79,): "the GPU has fallen off the bus",
    (92,): "many corrected ECC errors",
    (94,): "a memory error that affected one program",
    (95,): "a memory error that may affect every program",
    (109,): "a context switch timed out",
    (110,): "a security fault",
    (119, 120): "the GPU's system processor failed or timed out",
    (140,): "an ECC error from which the driver could not recover",
    (143,): "the GPU failed to start",
    (154,): "the driver asks for another recovery action",
}


def xid_text(xid: int) -> str:
    return next(
        (text for xids, text in _TEXTS.items() if xid in xids), f"see NVIDIA's catalogue for Xid {xid}"
    )
