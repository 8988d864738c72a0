"""Hosts that are network namespaces, and reach only each other."""

import contextlib
import os
import shutil
import subprocess

import pytest

FIREWALL = """
table inet site {
    chain inbound {
        type filter hook input priority 0; policy drop;
        ct state established accept
    }
}
"""


@contextlib.contextmanager
def hosts(addresses):
    """Yields a function that gives the prefix which runs a command on a host."""
    names = {host: f"tffrun-{os.getpid()}-{host}" for host in addresses}
    hub, *others = names

    def ip(words):
        return subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    try:
        ip(f"netns add {names[hub]}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Network namespaces cannot be made here.")
    try:
        ip(f"-n {names[hub]} link add net type bridge")
        for host in others:
            ip(f"netns add {(own := names[host])}")
            ip(f"-n {names[hub]} link add {host} type veth peer net netns {own}")
            ip(f"-n {names[hub]} link set {host} master net up")
        for host, address in addresses.items():
            ip(f"-n {names[host]} address add {address}/24 dev net")
            for device in ("lo", "net"):
                ip(f"-n {names[host]} link set {device} up")
        yield lambda host: ["ip", "netns", "exec", names[host]]
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@contextlib.contextmanager
def firewalls(on, guarded):
    """These hosts drop all but the replies to what they sent."""

    def nft(host, rules):
        done = subprocess.run([*on(host), "nft", "-f", "-"], input=rules, text=True)
        return done.returncode == 0

    try:
        if not (shutil.which("nft") and all(nft(host, FIREWALL) for host in guarded)):
            pytest.skip("A firewall cannot be made here. It takes nftables.")
        yield
    finally:
        for host in guarded if shutil.which("nft") else ():
            nft(host, "flush ruleset")
