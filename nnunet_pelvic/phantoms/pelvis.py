"""The two pelvic sites. The origin lies between the femoral heads."""

from nnunet_pelvic.phantoms.parts import (
    BLOOD,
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
from nnunet_pelvic.phantoms.shapes import Ball, Coil, Primitive, Stack, fan, tube

# fmt: off
_SOFT_TISSUE = (
    Part("Body", FAT, (Stack(((0, 12, -160, 158, 88), (0, 8, -20, 168, 104), (0, 4, 70, 162, 108),
                              (0, 2, 160, 150, 108), (0, 2, 260, 146, 108)), 2.6),), swells=4),
    Part("", MUSCLE, (Stack(((0, -5, -10, 70, 55), (0, -8, 50, 122, 80), (0, -8, 130, 134, 86),
                             (0, -8, 260, 130, 86)), 2.4),)),
    Part("", FAT, (Stack(((0, 15, -45, 35, 50), (0, 10, 20, 66, 66), (0, -6, 70, 100, 74), (0, -8, 130, 122, 76),
                          (0, -8, 260, 120, 76)), 2.4),)),
    Part("", MUSCLE, (Ball((80, 62, 20), (62, 36, 85)), Ball((116, 18, 55), (28, 52, 70)),
                      *tube((92, 4, -20, 54), (84, 10, -200, 62)), *tube((24, 74, 95, 16), (28, 68, 260, 24)),
                      *tube((78, -22, 10, 16), (58, 2, 85, 17), (40, 22, 260, 16))), paired=True),
)
_CAVITY = Stack(((0, -14, 18, 36, 32), (0, -12, 45, 66, 56), (0, -28, 85, 88, 50), (0, -34, 125, 114, 48),
                 (0, -34, 260, 114, 48)), 2.6)
_SMALL_BOWEL = (Coil(Ball((-6, -44, 88), (52, 24, 40)), 10, 900), Coil(Ball((0, -40, 165), (58, 28, 42)), 10, 1100))
_COLON = tube((-72, -30, 88, 22), (-90, -28, 135, 20), (-90, -26, 260, 19)) + tube(
    (92, -24, 260, 16), (94, -24, 135, 16), (72, -34, 95, 16))
_SIGMOID = tube((72, -34, 95, 16), (46, -34, 62, 15), (32, 4, 56, 16), (-22, 2, 64, 16), (-8, 30, 52, 15),
                (0, 42, 40, 14))
_ORGANS = (
    Part("Bladder", Tissue(8, wall=(40, 3)), (Ball((0, -20, 12), (36, 31, 25)),), moves=3, swells=7),
    Part("Rectum", Tissue(25, wall=(65, 4), mottle=15, gas=0.15),
         tube((0, 34, -58, 12), (0, 34, -30, 16), (0, 54, 5, 20), (0, 46, 34, 15)), moves=2, swells=2.5),
    Part("", BLOOD, tube((62, -36, -120, 5), (60, -34, 5, 5), (50, 12, 75, 5), (10, 12, 140, 6), (5, 12, 260, 8)),
         paired=True),
)
_SPINE = Part("", BONE, vertebrae((36, 152), (38, 186), (42, 220), radius=22, height=25))
_SACRUM: tuple[Primitive, ...] = (
    *vertebrae((40, 118), radius=24, height=26),
    Stack(((0, 84, 8, 7, 6), (0, 86, 35, 26, 9), (0, 74, 68, 44, 15), (0, 54, 92, 46, 20),
           (0, 48, 100, 30, 18))))
_CANAL = Part("", Tissue(15), tube((0, 80, 70, 4), (0, 72, 115, 7), (0, 66, 160, 8), (0, 74, 260, 8)))
_ILIUM: tuple[Primitive, ...] = (
    *fan((80, 12, 38, 12), (112, -42, 84, 8), (130, -8, 116, 8), (106, 38, 134, 8), (62, 68, 116, 9),
         (52, 72, 72, 10)), Stack(((80, 4, 24, 24, 27), (80, 12, 52, 13, 22))))
_LOWER_HIP: tuple[Primitive, ...] = (
    Stack(((68, 20, -22, 10, 16), (73, 4, 0, 20, 32), (80, 4, 24, 24, 27))),
    *tube((64, -22, 4, 11), (36, -48, -14, 9), (11, -56, -22, 11)),
    *tube((11, -56, -24, 10), (18, -38, -50, 7), (52, 26, -70, 13), (66, 32, -40, 13), (68, 24, -5, 13)))
_JOINT = Part("", MUSCLE, (Ball((88, 0, -2), (25, 25, 25)),), paired=True)
_FEMUR: tuple[Primitive, ...] = (
    Ball((88, 0, -2), (22, 22, 22)), *tube((90, 0, -4, 15), (122, 10, -34, 17)),
    *tube((132, 14, -18, 14), (122, 10, -45, 19), (114, 8, -68, 15)))
_SHAFT = tube((114, 8, -68, 15), (102, 4, -200, 13))
_HIP_BONE = Tissue(330, wall=(680, 2), mottle=20)

PELVIS = Site(
    parts=(
        *_SOFT_TISSUE,
        Part("Spc_Bowel", MESENTERY, (_CAVITY,), swells=2),
        Part("Bowel_Small", SMALL_BOWEL, _SMALL_BOWEL, swells=1, inside="Spc_Bowel"),
        Part("Bowel_Large", LARGE_BOWEL, _COLON + _SIGMOID, moves=4, swells=2, inside="Spc_Bowel"),
        *_ORGANS,
        _SPINE,
        Part("BoneMarrow^LS", Tissue(190, wall=(450, 2), mottle=20), _SACRUM, swells=1),
        _CANAL,
        Part("BoneMarrow^Iliac", Tissue(250, wall=(560, 2), mottle=20), _ILIUM, paired=True, swells=1),
        Part("BoneMarrow^LowPv", _HIP_BONE, _LOWER_HIP, paired=True, swells=1),
        _JOINT,
        Part("", _HIP_BONE, _SHAFT, paired=True),
        Part("BoneMarrow^LowPv", _HIP_BONE, _FEMUR, paired=True),
    ),
    field_mm=(228, 320), centre=(0, 8, 42), size=0.86, back=112,
    target=(Stack(((0, 30, -66, 26, 26), (0, 34, -20, 40, 36), (0, 30, 40, 66, 44), (0, 24, 108, 52, 30))),),
    dose_gy=50,
    unions={
        "BoneMarrow": ("BoneMarrow^Iliac", "BoneMarrow^LowPv", "BoneMarrow^LS"),
        "Bowel": ("Bowel_Small", "Bowel_Large"),
        "Spc_Bowel": ("Spc_Bowel", "Bowel"),
    },
    open_top=("Spc_Bowel", "Bowel", "Bowel_Small", "Bowel_Large"),
)

MALE_PELVIS = Site(
    parts=(
        *_SOFT_TISSUE,
        Part("", MESENTERY, (_CAVITY,), swells=2),
        Part("", SMALL_BOWEL, _SMALL_BOWEL, swells=1),
        Part("", LARGE_BOWEL, _COLON, moves=2, swells=2),
        Part("Colon_Sigmoid", LARGE_BOWEL, _SIGMOID, moves=4, swells=2),
        *_ORGANS,
        Part("SeminalVes", Tissue(28), tube((5, 14, -10, 6), (16, 22, 0, 8), (28, 26, 10, 6)), paired=True, swells=1),
        Part("Prostate", Tissue(48), (Ball((0, -4, -28), (23, 18, 20)),), moves=2, swells=3),
        Part("PenileBulb", Tissue(70), (Ball((0, -2, -66), (10, 15, 8)),), moves=2, swells=1),
        _SPINE,
        Part("", BONE, _SACRUM, swells=1),
        _CANAL,
        Part("Bone_Pelvic_{}", BONE, _ILIUM + _LOWER_HIP, paired=True, swells=1),
        _JOINT,
        Part("Femur_{}", _HIP_BONE, _FEMUR + _SHAFT, paired=True),
    ),
    field_mm=(228, 320), centre=(0, 8, 32), size=0.86, back=112,
    target=(Ball((0, -2, -24), (32, 27, 31)),),
    dose_gy=78,
)
# fmt: on
