"""The HTTP proxy through which a site dials out, by the usual variables."""

import urllib.parse
import urllib.request

from tffrun import errors
from tffrun.transport import ports


def for_host(host: str, port: int) -> str:
    """Returns the proxy's URL, which may hold a password, or "" for none."""
    proxies = urllib.request.getproxies_environment()
    url = proxies.get("https") or proxies.get("http")
    if not url or urllib.request.proxy_bypass(f"{host}:{port}"):
        return ""
    parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
    if ports.is_this_host(host) and not ports.is_this_host(parts.hostname or ""):
        return ""  # Another host's loopback is not ours.
    if parts.scheme != "http" or not parts.hostname:
        raise errors.Error(
            f"The proxy {shown(url)} is not one that a site can use. Set https_proxy "
            f"to http://HOST:PORT, or add {host} to no_proxy."
        )
    return f"http://{parts.netloc}"


def shown(url: str) -> str:
    """Leaves out any user and password."""
    return url.rpartition("@")[2]
