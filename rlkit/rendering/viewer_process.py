"""The child process of `Viewer`. It runs as a script, and imports nothing from rlkit.

It first prints "open" or an error message. It then reads frames from stdin, each as a line with
the height and the width, followed by the RGB bytes. It replies to each with the CPU seconds that it
used. It exits when the window is closed or the parent process has exited.
"""

import contextlib
import os
import sys
import threading
import time

import pygame

HEADLESS_DRIVERS = {"dummy", "evdev", "offscreen"}  # SDL silently falls back to these.
MAX_INITIAL_SCALE = 4
MAX_DESKTOP_FRACTION = 0.85
POLL_INTERVAL_MS = 250
FRAME_EVENT = pygame.event.custom_type()


def open_window(title: str) -> pygame.Window:
    pygame.display.init()
    driver = pygame.display.get_driver()
    if driver in HEADLESS_DRIVERS and driver not in os.environ.get("SDL_VIDEODRIVER", "").lower():
        raise pygame.error("there is no display")
    if driver == "x11":  # Without a GPU, a software framebuffer is cheaper than OpenGL.
        os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
    return pygame.Window(title, (480, 360), resizable=True)


def read_frames() -> None:
    """Post an event for each frame on stdin, and a quit event at the end of the stream."""
    # Unlike `sys.stdin`, a separate reader may still be blocked when the interpreter exits.
    pipe = os.fdopen(0, "rb", closefd=False)
    with contextlib.suppress(pygame.error):  # Raised after the window is closed.
        while (header := pipe.readline()).endswith(b"\n"):
            height, width = map(int, header.split())
            byte_count = height * width * 3
            pixels = pipe.read(byte_count)
            if len(pixels) == byte_count:
                image = pygame.image.frombuffer(pixels, (width, height), "RGB")
                pygame.event.post(pygame.Event(FRAME_EVENT, image=image))
        pygame.event.post(pygame.Event(pygame.QUIT))


def scale_to_fit(size: tuple[int, int], max_size: tuple[float, float]) -> tuple[int, int]:
    """Scale `size` to fit in `max_size`. Upscaling uses an integer factor, for uniform pixels."""
    width, height = size
    factor = min(max_size[0] / width, max_size[1] / height)
    if factor >= 1:
        factor = int(factor)
    return max(1, int(width * factor)), max(1, int(height * factor))


def resize_window(window: pygame.Window, width: int, height: int) -> None:
    desktop_width, desktop_height = pygame.display.get_desktop_sizes()[0]
    max_width = min(MAX_DESKTOP_FRACTION * desktop_width, MAX_INITIAL_SCALE * width)
    max_height = min(MAX_DESKTOP_FRACTION * desktop_height, MAX_INITIAL_SCALE * height)
    window.size = scale_to_fit((width, height), (max_width, max_height))
    window.position = pygame.WINDOWPOS_CENTERED


def draw_image(window: pygame.Window, image: pygame.Surface | None) -> None:
    surface = window.get_surface()
    surface.fill("black")
    if image is not None:
        size = scale_to_fit(image.size, surface.size)
        scale = pygame.transform.smoothscale if size < image.size else pygame.transform.scale
        scaled = image if size == image.size else scale(image.convert(surface), size)
        surface.blit(scaled, scaled.get_rect(center=surface.get_rect().center))
    window.flip()


def run_event_loop(window: pygame.Window, parent_pid: int) -> None:
    image = None
    last_cpu_time = time.process_time()
    # A fork of the parent can keep the pipe open after the parent exits, so poll the pid too.
    while os.getppid() == parent_pid:
        event = pygame.event.wait(POLL_INTERVAL_MS)
        if event.type in (pygame.QUIT, pygame.WINDOWCLOSE):
            return
        if event.type == FRAME_EVENT:
            if image is None or image.size != event.image.size:
                resize_window(window, *event.image.size)
            image = event.image
            draw_image(window, image)
            cpu_time = time.process_time()
            send_reply(cpu_time - last_cpu_time)
            last_cpu_time = cpu_time
        elif event.type in (pygame.WINDOWEXPOSED, pygame.WINDOWSIZECHANGED):
            draw_image(window, image)
            last_cpu_time = time.process_time()


def send_reply(message: object) -> None:
    os.write(1, f"{message}\n".encode())


def main(title: str) -> None:
    parent_pid = os.getppid()
    try:
        window = open_window(title)
    except pygame.error as error:
        send_reply(error)
        return
    send_reply("open")
    threading.Thread(target=read_frames, daemon=True).start()
    run_event_loop(window, parent_pid)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # The parent has exited.
        main(sys.argv[1])
