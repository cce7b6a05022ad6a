"""Giving a new file the permissions of another, such as the one that it replaces."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

_ACL = "system.posix_acl_access"


def copy_permissions(earlier: Path, new: Path) -> None:
    """Copies the owner, group, access list and mode. Where the group cannot be kept, the new one gets no access."""
    status = earlier.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner in (status.st_uid, -1):  # Only root may give a file away.
        with suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    keeps_group = new.stat().st_gid == status.st_gid
    if sys.platform == "linux":
        with suppress(OSError):  # There is none, or the file system has no such lists.
            os.removexattr(new, _ACL)
        with suppress(OSError):
            if keeps_group:
                os.setxattr(new, _ACL, os.getxattr(earlier, _ACL))
    with suppress(PermissionError):  # A mounted bucket or share may have no modes.
        new.chmod(mode if keeps_group else mode & ~stat.S_IRWXG)
