"""Gives each rank a network namespace, and passes their packets on after a delay.

The links are TUN devices and the switch is a thread, since not every kernel has netem.
"""

import collections
import ctypes
import fcntl
import os
import select
import shutil
import struct
import subprocess
import threading
import time
from pathlib import Path

LINK = "link0"
NEW_USER, NEW_NETWORK = 0x10000000, 0x40000000
SET_INTERFACE, TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
LAST_BYTE_OF_DESTINATION = 19


def is_possible():
    command = ["unshare", "--map-root-user", "--net", "ip", "tuntap", "add", LINK, "mode", "tun"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


def move_to_own_host(rank):
    """Returns the other end of its only link."""
    user = os.getuid()
    if ctypes.CDLL(None, use_errno=True).unshare(NEW_USER | NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "unshare")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, SET_INTERFACE, struct.pack("16sH22x", LINK.encode(), TUN_WITHOUT_HEADERS))
    commands = [f"address add 192.0.2.{rank + 1}/24 dev {LINK}", f"link set {LINK} mtu 9000 up"]
    for command in [*commands, "link set lo up"]:
        subprocess.run(["ip", *command.split()], check=True)
    return end


class Switch(threading.Thread):
    def __init__(self, ends, delay):
        super().__init__(daemon=True)
        self.ends, self.delay, self.packets, self.is_on = ends, delay, 0, True
        self.start()

    def run(self):
        held = collections.deque()
        while self.is_on:
            wait = max(held[0][0] - time.monotonic(), 0) if held else 0.1
            for end in select.select(self.ends, [], [], wait)[0]:
                packet = os.read(end, 2**16)
                if packet[0] >> 4 == 4:  # The kernel also greets its neighbours in IPv6.
                    held.append((time.monotonic() + self.delay, packet))
            while held and held[0][0] <= time.monotonic():
                packet = held.popleft()[1]
                os.write(self.ends[packet[LAST_BYTE_OF_DESTINATION] - 1], packet)
                self.packets += 1

    def stop(self):
        """From now on every packet is lost."""
        self.is_on = False
        self.join()
