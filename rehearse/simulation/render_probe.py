"""Renders one frame. `doctor` runs it with `python -m`, in a child process, since a broken OpenGL driver can abort."""

import sys
from contextlib import closing

from rehearse.errors import UserError
from rehearse.simulation.aloha import RENDERING_HINT, Camera, Scene, SimulatedEpisode


def main() -> None:
    try:
        scene = Scene("transfer_cube")
        with closing(Camera(scene, 48, 64, plain=True)) as camera:
            if not camera.render(SimulatedEpisode(scene, 0).physics).any():
                raise UserError(f"The simulator renders black images here. {RENDERING_HINT}")
    except UserError as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
