"""Flux's `[access]` table: whom its private mode keeps from other users' jobs."""

import grp
import os
import pwd
import re
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct

from fluxsched.fluxion.tables import table
from fluxsched.protocol.message import ROLE_OWNER

_ROLE_ADMIN = 0x8


class Access(Struct, frozen=True):
    private: bool = False
    admin_users: tuple[str, ...] = ()
    admin_groups: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        admin = table(config, "access", "roles", "admin")
        private = bool(table(config, "access").get("private-mode"))
        return cls(private, tuple(admin.get("users", ())), tuple(admin.get("groups", ())))

    def restricts(self, user: int, roles: int | None) -> bool:
        """`roles` are those that a broker gave the request. Without one they are worked out as it would."""
        if not self.private:
            return False
        return not self._is_admin(user) if roles is None else not roles & (ROLE_OWNER | _ROLE_ADMIN)

    def _is_admin(self, user: int) -> bool:
        try:
            account = pwd.getpwuid(user)
            groups = os.getgrouplist(account.pw_name, account.pw_gid) if self.admin_groups else ()
            return account.pw_name in self.admin_users or any(
                grp.getgrgid(group).gr_name in self.admin_groups for group in groups
            )
        except KeyError:
            return False


def without_job_ids(note: str) -> str:
    return re.sub(r"\bjob [0-9]+(, which has priority -?[0-9]+| and [0-9]+ more)?", "another job", note)
