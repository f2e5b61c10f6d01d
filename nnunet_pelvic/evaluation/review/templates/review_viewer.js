"use strict";
// Draws one axial slice with its outlines, and handles scrolling, zooming and windowing.
const $ = (id) => document.getElementById(id);
const read = (id) => JSON.parse($(id).textContent);
const settings = read("settings");

const viewer = (() => {
  const canvas = $("canvas");
  const plane = document.createElement("canvas");
  let scan = null, layers = [], view = null, drawing = 0;

  function windowed(image) {
    [plane.height, plane.width] = scan.shape.slice(1);
    const context = plane.getContext("2d", { willReadFrequently: true });
    context.drawImage(image, 0, 0);
    const pixels = context.getImageData(0, 0, plane.width, plane.height);
    const level = Number($("level").value), width = Math.max(Number($("width").value), 1);
    const gray = Uint8ClampedArray.from(settings.levels, (hu) => ((hu - level) / width + 0.5) * 255);
    const data = pixels.data;
    for (let i = 0; i < data.length; i += 4) data[i] = data[i + 1] = data[i + 2] = gray[data[i]];
    context.putImageData(pixels, 0, 0);
    return plane;
  }

  async function draw() {
    const turn = ++drawing, slice = Number($("slice").value), image = new Image();
    image.src = "data:image/png;base64," + scan.slices[slice];
    await image.decode();
    if (turn !== drawing) return; // the observer has scrolled on

    const [count, rows, columns] = scan.shape, [, rowMm, columnMm] = scan.spacing;
    const width = canvas.clientWidth, height = canvas.clientHeight, density = devicePixelRatio;
    [canvas.width, canvas.height] = [width * density, height * density];
    const scale = view.zoom * Math.min(width / (columns * columnMm), height / (rows * rowMm));
    const x = (column) => width / 2 + view.x + (column - columns / 2) * columnMm * scale;
    const y = (row) => height / 2 + view.y + (row - rows / 2) * rowMm * scale;
    const context = canvas.getContext("2d");
    context.scale(density, density);
    context.drawImage(windowed(image), x(0), y(0), x(columns) - x(0), y(rows) - y(0));

    for (const layer of layers) {
      if (!$(layer.dashed ? "guide" : "outlines").checked) continue;
      context.beginPath();
      for (const ring of layer.outlines[slice] ?? []) {
        for (let i = 0; i < ring.length; i += 2) context[i ? "lineTo" : "moveTo"](x(ring[i]), y(ring[i + 1]));
        context.closePath();
      }
      Object.assign(context, { strokeStyle: layer.color, lineWidth: layer.bold ? 2.5 : 1.3, lineJoin: "round" });
      context.setLineDash(layer.dashed ? [5, 4] : []);
      context.stroke();
    }

    Object.assign(context, { fillStyle: "#e4e9ef", font: "14px sans-serif", textAlign: "center" });
    for (const [text, left, top] of [["R", 14, height / 2], ["L", width - 14, height / 2], ["A", width / 2, 20]]) {
      context.fillText(text, left, top);
    }
    context.fillRect(50, height - 14, 5 * scale, 2);
    context.fillText("5 mm", 26, height - 9);
    $("position").textContent = `Slice ${slice + 1} of ${count}`;
  }

  function goTo(slice) {
    $("slice").value = slice;
    draw();
  }
  const step = (slices) => goTo(Number($("slice").value) + slices);
  function setWindow(level, width) {
    [$("level").value, $("width").value] = [Math.round(level), Math.max(Math.round(width), 1)];
    draw();
  }
  const whole = () => (view = { zoom: 1, x: 0, y: 0 });

  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (!event.ctrlKey) return step(-Math.sign(event.deltaY));
    const zoom = Math.min(Math.max(view.zoom * 1.15 ** -Math.sign(event.deltaY), 1), 20), change = zoom / view.zoom;
    view = { zoom, x: view.x * change, y: view.y * change };
    draw();
  }, { passive: false });
  canvas.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
    if (buttons === 2) setWindow(Number($("level").value) + movementY, Number($("width").value) + 2 * movementX);
    if (buttons !== 1) return;
    view.x += movementX;
    view.y += movementY;
    draw();
  });
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  canvas.addEventListener("dblclick", () => whole() && draw());
  addEventListener("resize", draw);
  for (const id of ["slice", "level", "width", "outlines", "guide"]) $(id).addEventListener("input", draw);
  for (const button of document.querySelectorAll("[data-window]")) {
    button.addEventListener("click", () => setWindow(...button.dataset.window.split(",").map(Number)));
  }

  return {
    step,
    goTo,
    show(newScan, newLayers) {
      if (newScan !== scan) whole();
      [scan, layers] = [newScan, newLayers];
      $("slice").max = scan.shape[0] - 1;
      draw();
    },
  };
})();
