"""The systemd user unit that brings a launcher back after a reboot."""

from fluxsched.api.client.launchers import Post

_UNIT = """\
[Unit]
Description=fluxsched launcher

[Service]
ExecStart={command}
Restart=always
RestartSec=5
# Running jobs outlive the launcher.
KillMode=process
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy=default.target
"""
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%", "$": "$$"})


def unit_text(post: Post) -> str:
    return _UNIT.format(command=" ".join(f'"{word.translate(_ESCAPES)}"' for word in post.command))
