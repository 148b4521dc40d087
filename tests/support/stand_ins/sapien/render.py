class RenderMaterial:
    def __init__(self, **looks):
        raise RuntimeError("failed to find a rendering device")
