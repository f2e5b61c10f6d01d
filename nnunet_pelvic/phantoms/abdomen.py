"""The upper abdomen. The origin lies in the middle of the body, level with the pancreas."""

from nnunet_pelvic.phantoms.parts import (
    BONE,
    FAT,
    LARGE_BOWEL,
    MESENTERY,
    MUSCLE,
    SMALL_BOWEL,
    Part,
    Site,
    Tissue,
    vertebrae,
)
from nnunet_pelvic.phantoms.shapes import Ball, Coil, Stack, tube

_KIDNEY = Tissue(130, wall=(190, 6))

# fmt: off
ABDOMEN = Site(
    parts=(
        Part("Body", FAT, (Stack(((0, 0, -200, 152, 110), (0, 0, 200, 164, 116)), 2.5),), swells=4),
        Part("", MUSCLE, (Stack(((0, 0, -200, 138, 98), (0, 0, 200, 152, 104)), 2.5),)),
        Part("", MESENTERY, (Stack(((0, -4, -200, 126, 84), (0, -4, 200, 140, 90)), 2.5),)),
        Part("", Tissue(-820, mottle=40), (Ball((70, 8, 170), (64, 78, 95)),), paired=True),
        Part("", MUSCLE, tube((26, 80, -200, 20), (24, 84, 200, 16)) + tube((40, 34, -200, 17), (28, 42, -10, 8)),
             paired=True),
        Part("Liver", Tissue(100, mottle=4), (Ball((-74, -6, 46), (56, 68, 66)), Ball((-14, -44, 66), (66, 34, 32))),
             moves=3, swells=3),
        Part("Spleen", Tissue(120), (Ball((100, 34, 56), (26, 36, 44)),), moves=3, swells=3),
        Part("Bowel_Small", SMALL_BOWEL, (Coil(Ball((8, -34, -100), (66, 30, 44)), 10, 1500),), swells=1),
        Part("Bowel_Large", LARGE_BOWEL, tube((-96, -4, -200, 21), (-98, -14, -30, 20), (-56, -60, -36, 18),
                                              (0, -66, -52, 17), (70, -52, -28, 17), (112, -12, 18, 17),
                                              (104, 4, -50, 15), (100, 4, -200, 14)), moves=3, swells=2),
        Part("Stomach", Tissue(10, wall=(70, 4), mottle=10, gas=0.15),
             tube((48, 2, 76, 27), (66, -34, 44, 30), (30, -54, 4, 21), (-16, -42, 6, 12)), moves=3, swells=4),
        Part("Kidney_L", _KIDNEY, tube((58, 48, 4, 21), (70, 44, -22, 26), (70, 36, -52, 21)), moves=3, swells=2),
        Part("Kidney_R", _KIDNEY, tube((-58, 48, -12, 21), (-70, 44, -38, 26), (-70, 36, -68, 21)), moves=3, swells=2),
        Part("Pancreas", Tissue(80, mottle=10), tube((-20, -12, -22, 15), (-6, -24, 2, 11), (38, -8, 12, 11),
                                                     (76, 16, 24, 8)), moves=2, swells=1.5),
        Part("Duodenum", Tissue(30, wall=(110, 3), gas=0.05),
             tube((-22, -38, 6, 11), (-48, -12, 2, 11), (-46, -4, -48, 11), (4, -10, -52, 10), (30, -8, -24, 10)),
             moves=2, swells=1),
        Part("A_Aorta", Tissue(210), tube((6, 12, -200, 9), (8, 16, 0, 11), (16, 22, 200, 12)), swells=1),
        Part("", BONE, vertebrae(*((46, z) for z in range(-160, 200, 32)), radius=21, height=25)),
        Part("", BONE, tuple(rod for z in (44, 76, 108, 140, 172) for rod in tube(
            (30, 76, z, 5), (90, 88, z - 8, 5), (146, 34, z - 26, 5), (140, -40, z - 50, 4.5))), paired=True),
        Part("", Tissue(5), tube((0, 75, -200, 8), (0, 75, 200, 8))),
        Part("SpinalCord", Tissue(45), tube((0, 75, -200, 4.5), (0, 75, 200, 5))),
    ),
    field_mm=(228, 320), centre=(0, 4, 0), size=0.86, back=114,
    target=(Ball((-14, -14, -14), (32, 28, 32)),),
    dose_gy=50,
)
# fmt: on
