"""Works in place, and adds a key to the dict."""


def custom_kernel(data):
    x, settings, out = data
    assert "seen" not in settings
    settings["seen"] = True
    out.copy_(x.tanh_().mul_(settings["weight"]))
    settings["weight"].zero_()
    return out
