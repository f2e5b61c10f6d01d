"""The head and neck. The origin lies between the ears."""

from nnunet_pelvic.phantoms.parts import AIR, BLOOD, BONE, DENSE_BONE, FAT, MUSCLE, Part, Site, Tissue, vertebrae
from nnunet_pelvic.phantoms.shapes import Ball, Stack, fan, tube

# fmt: off
HEAD_NECK = Site(
    parts=(
        Part("Body", FAT, (Ball((0, 0, 34), (76, 96, 78)), Ball((0, -38, -22), (70, 62, 76)),
                           *tube((0, -88, 12, 6), (0, -102, -18, 11)),
                           Stack(((0, 26, -240, 150, 70), (0, 28, -165, 146, 64), (0, 22, -135, 62, 58),
                                  (0, 12, -90, 58, 60), (0, 12, 0, 72, 68)))), swells=2),
        Part("", MUSCLE, (Stack(((0, 30, -240, 134, 54), (0, 32, -168, 128, 48), (0, 24, -138, 50, 48),
                                 (0, 20, -90, 46, 44), (0, 20, 0, 52, 52))), Ball((0, -48, -44), (46, 40, 34)))),
        Part("", Tissue(-800, mottle=40), (Ball((62, 28, -230), (42, 44, 62)),), paired=True),
        Part("", DENSE_BONE, (Ball((0, 0, 38), (70, 90, 68)), *tube((-58, 2, -2, 12), (58, 2, -2, 12)))),
        Part("Brain", Tissue(34, mottle=3), (Ball((0, 4, 48), (62, 78, 51)), Ball((0, 36, 8), (46, 36, 28)))),
        Part("", BONE, vertebrae(*((8, z) for z in range(-32, -240, -18)), radius=12, height=14)),
        Part("", Tissue(5), tube((0, 6, 22, 15), (0, 14, -8, 14), (0, 25, -28, 8), (0, 25, -260, 8))),
        Part("SpinalCord", Tissue(45), tube((0, 23, -24, 5), (0, 25, -34, 5), (0, 25, -260, 4.5))),
        Part("Brainstem", Tissue(48), tube((0, 6, 22, 11), (0, 9, 4, 13), (0, 21, -20, 6)), swells=1),
        Part("Ear_Internal_{}", Tissue(150), (Ball((38, -1, -3), (7, 5, 5)),), paired=True),
        Part("", BONE, tube((36, -62, -10, 9), (22, -82, -30, 7), (0, -88, -32, 7)), paired=True),
        Part("", FAT, tube((31, -72, 14, 18), (14, -34, 14, 6)), paired=True),
        Part("OpticNrv_{}", Tissue(45), tube((30, -64, 14, 2.3), (22, -50, 14, 2.2), (12, -30, 15, 2.2)), paired=True),
        Part("Eye_{}", Tissue(10, wall=(60, 1.2)), (Ball((31, -73, 14), (12, 12, 12)),), paired=True),
        Part("Lens_{}", Tissue(110), (Ball((31, -81, 14), (4.7, 2.3, 4.7)),), paired=True),
        Part("Parotid_{}", Tissue(-15, mottle=8), (Ball((55, -6, -32), (11, 17, 25)), Ball((45, -4, -32), (13, 8, 14))),
             paired=True, moves=2, swells=1.5),
        Part("Glnd_Submand_{}", Tissue(20), (Ball((28, -30, -76), (10, 14, 14)),), paired=True, moves=2, swells=1),
        Part("Bone_Mandible", DENSE_BONE,
             (*tube((44, -26, -58, 7), (36, -60, -68, 8), (16, -80, -70, 9), (0, -82, -70, 9)),
              *fan((44, -28, -58, 5), (50, -20, -12, 5), (48, -31, -22, 4), (46, -42, -22, 4))), paired=True),
        Part("", BLOOD, tube((26, -6, -20, 4), (28, -8, -240, 5)), paired=True),
        Part("Larynx", Tissue(70, wall=(220, 2.5)), tube((0, -24, -98, 17), (0, -22, -122, 14)), moves=1, swells=1),
        Part("Esophagus", Tissue(22, wall=(80, 2)), tube((0, -5, -140, 6), (5, -6, -260, 7)), swells=1),
        Part("", AIR, tube((0, -80, -14, 6), (0, -20, -18, 9), (0, -18, -80, 8), (0, -24, -112, 5), (0, -21, -145, 8),
                           (0, -22, -260, 8))),
    ),
    field_mm=(288, 320), centre=(0, 0, -32), size=0.93, back=96,
    target=(Ball((12, -22, -58), (30, 26, 36)), *tube((34, 0, -50, 16), (36, 2, -125, 16))),
    dose_gy=70,
    unions={"Eye_L": ("Eye_L", "Lens_L"), "Eye_R": ("Eye_R", "Lens_R")},
)
# fmt: on
