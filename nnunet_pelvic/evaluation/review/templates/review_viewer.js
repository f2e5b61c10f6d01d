"use strict";
// Draws the axial, sagittal and coronal planes through one point, and handles scrolling, zooming and windowing.
const $ = (id) => document.getElementById(id);
const read = (id) => JSON.parse($(id).textContent);
const settings = read("settings");

const viewer = (() => {
  const WHEEL_PIXELS = 50; // of a trackpad's travel, for one slice
  const CLICK_PIXELS = 4;
  // Axes are 0 for slices, 1 for rows and 2 for columns. A plane cuts one, and shows two.
  const planes = [
    { canvas: $("canvas"), cuts: 0, across: 2, down: 1, sides: "RLA" },
    { canvas: $("sagittal"), cuts: 2, across: 1, down: 0, sides: "APS" },
    { canvas: $("coronal"), cuts: 1, across: 2, down: 0, sides: "RLS" },
  ];
  const scratch = document.createElement("canvas");
  const point = [0, 0, 0];
  let scan = null, levels = null, layers = [], pending = false;

  async function decode(wanted) {
    const [count, rows, columns] = wanted.shape, all = new Uint8Array(count * rows * columns);
    const context = new OffscreenCanvas(columns, rows).getContext("2d", { willReadFrequently: true });
    for (const [k, png] of wanted.slices.entries()) {
      const image = await createImageBitmap(new Blob([Uint8Array.from(atob(png), (c) => c.charCodeAt(0))]));
      if (wanted !== scan) return; // the observer has gone on
      context.drawImage(image, 0, 0);
      const { data } = context.getImageData(0, 0, columns, rows);
      for (let i = 0; i < rows * columns; i++) all[k * rows * columns + i] = data[4 * i];
    }
    levels = all;
    redraw();
  }

  // The mm from a picture's left or top edge to a voxel's edge. The head is at the top, and slices may be uneven.
  const mm = (axis, index) => (axis ? index * scan.spacing[axis] : scan.edges.at(-1) - scan.edges[index]);
  const length = (axis) => mm(axis, axis ? scan.shape[axis] : 0);
  const middle = (axis) => (mm(axis, point[axis]) + mm(axis, point[axis] + 1)) / 2;
  const indexAt = (axis, at) =>
    axis ? Math.floor(at / scan.spacing[axis]) : scan.edges.findLastIndex((edge) => edge <= length(0) - at);

  function placement({ canvas, across, down, view }) {
    const width = canvas.clientWidth, height = canvas.clientHeight;
    const scale = view.zoom * Math.min(width / length(across), height / length(down));
    const left = width / 2 + view.x - (length(across) / 2) * scale, top = height / 2 + view.y - (length(down) / 2) * scale;
    return { width, height, scale, left, top };
  }

  // Side views get a row for each mm, from the slice that lies there.
  function picture({ cuts, across, down }) {
    const strides = [scan.shape[1] * scan.shape[2], scan.shape[2], 1];
    const level = Number($("level").value), width = Number($("width").value);
    const gray = Uint8ClampedArray.from(settings.levels, (hu) => ((hu - level) / width + 0.5) * 255);
    const image = new ImageData(scan.shape[across], down ? scan.shape[down] : Math.ceil(length(0)));
    const pixels = new Uint32Array(image.data.buffer);
    for (let row = 0; row < image.height; row++) {
      const index = down ? row : indexAt(0, ((row + 0.5) * length(0)) / image.height);
      const start = point[cuts] * strides[cuts] + index * strides[down];
      for (let i = 0; i < image.width; i++) {
        pixels[row * image.width + i] = 0xff000000 + 0x010101 * gray[levels[start + i * strides[across]]];
      }
    }
    [scratch.width, scratch.height] = [image.width, image.height];
    scratch.getContext("2d").putImageData(image, 0, 0);
    return scratch;
  }

  // Where one slice's rings cross a side view, in mm along it.
  function crossings(rings, { cuts, across }) {
    const at = point[cuts] + 0.5, u = 2 - cuts, v = 2 - across, found = [];
    for (const ring of rings ?? []) {
      for (let i = 0, j = ring.length - 2; i < ring.length; j = i, i += 2) {
        if (ring[i + u] < at === ring[j + u] < at) continue;
        const share = (at - ring[j + u]) / (ring[i + u] - ring[j + u]);
        found.push(mm(across, ring[j + v] + share * (ring[i + v] - ring[j + v])));
      }
    }
    return found;
  }

  function trace(outlines, plane) {
    const path = new Path2D();
    const line = (x0, y0, x1, y1) => (path.moveTo(x0, y0), path.lineTo(x1, y1));
    if (plane.cuts === 0) {
      for (const ring of outlines[point[0]] ?? []) {
        for (let i = 0; i < ring.length; i += 2) path[i ? "lineTo" : "moveTo"](mm(2, ring[i]), mm(1, ring[i + 1]));
        path.closePath();
      }
      return path;
    }
    let below = [];
    for (let k = 0; k <= scan.shape[0]; k++) {
      const here = crossings(outlines[k], plane), ends = [...below, ...here].sort((a, b) => a - b);
      for (let i = 0; i < ends.length; i += 2) line(ends[i], mm(0, k), ends[i + 1], mm(0, k)); // in one slice only
      for (const x of here) line(x, mm(0, k), x, mm(0, k + 1));
      below = here;
    }
    return path;
  }

  function draw(plane) {
    const { canvas, across, down, sides } = plane, { width, height, scale, left, top } = placement(plane);
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    if (!levels) return;
    context.save();
    context.transform(scale, 0, 0, scale, left, top);
    context.drawImage(picture(plane), 0, 0, length(across), length(down));
    for (const layer of layers) {
      if (!$(layer.dashed ? "guide" : "outlines").checked) continue;
      const lineWidth = (layer.height === 2 && !layer.dashed ? 2.5 : 1.3) / scale;
      Object.assign(context, { strokeStyle: layer.color, lineWidth, lineJoin: "round" });
      context.setLineDash(layer.dashed ? [5 / scale, 4 / scale] : []);
      context.stroke(trace(layer.outlines, plane));
    }
    context.restore();

    // Marks at the edges show where the other two planes lie, and hide no anatomy.
    const x = left + middle(across) * scale, y = top + middle(down) * scale;
    context.fillStyle = "#7fb2f0";
    for (const mark of [[x, 0, 1, 12], [x, height - 12, 1, 12], [0, y, 12, 1], [width - 12, y, 12, 1]]) context.fillRect(...mark);
    Object.assign(context, { fillStyle: "#e4e9ef", font: "14px sans-serif", textAlign: "center" });
    context.fillText(sides[0], 22, height / 2);
    context.fillText(sides[1], width - 22, height / 2);
    context.fillText(sides[2], width / 2, 26);
    context.fillRect(50, height - 14, 5 * scale, 2);
    context.fillText("5 mm", 26, height - 9);
  }

  function redraw() {
    $("slice").value = point[0];
    $("position").textContent = `Slice ${point[0] + 1} of ${scan.shape[0]}`;
    for (const id of ["level", "width"]) $(`${id}-value`).value = $(id).value;
    if (pending) return;
    pending = true;
    requestAnimationFrame(() => {
      pending = false;
      planes.forEach(draw);
    });
  }

  function move(axis, index) {
    point[axis] = Math.min(Math.max(index, 0), scan.shape[axis] - 1);
    redraw();
  }
  function setWindow(level, width) {
    [$("level").value, $("width").value] = [Math.round(level), Math.round(width)];
    redraw();
  }
  const whole = (plane) => (plane.view = { zoom: 1, x: 0, y: 0 });

  for (const plane of planes) {
    const { canvas } = plane;
    let wheeled = 0, dragged = 0;
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      // A mouse's notch is one slice. A trackpad sends many small steps, which add up.
      const notches = event.deltaMode ? Math.sign(event.deltaY) : Math.min(Math.max(event.deltaY / WHEEL_PIXELS, -1), 1);
      if (event.ctrlKey) {
        const { view } = plane, zoom = Math.min(Math.max(view.zoom * 1.2 ** -notches, 1), 20);
        plane.view = { zoom, x: (view.x * zoom) / view.zoom, y: (view.y * zoom) / view.zoom };
        return redraw();
      }
      wheeled = wheeled * notches < 0 ? notches : wheeled + notches;
      const steps = Math.trunc(wheeled);
      wheeled -= steps;
      if (steps) move(plane.cuts, point[plane.cuts] - steps);
    }, { passive: false });
    canvas.addEventListener("pointerdown", () => (dragged = 0));
    canvas.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
      if (buttons === 2) setWindow(Number($("level").value) + movementY, Number($("width").value) + 2 * movementX);
      if (buttons !== 1) return;
      dragged += Math.abs(movementX) + Math.abs(movementY);
      plane.view.x += movementX;
      plane.view.y += movementY;
      redraw();
    });
    canvas.addEventListener("click", ({ offsetX, offsetY }) => {
      if (dragged > CLICK_PIXELS) return;
      const { scale, left, top } = placement(plane);
      move(plane.across, indexAt(plane.across, (offsetX - left) / scale));
      move(plane.down, indexAt(plane.down, (offsetY - top) / scale));
    });
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("dblclick", () => whole(plane) && redraw());
  }
  addEventListener("resize", redraw);
  $("slice").addEventListener("input", () => move(0, Number($("slice").value)));
  for (const id of ["level", "width", "outlines", "guide"]) $(id).addEventListener("input", redraw);
  for (const button of document.querySelectorAll("[data-window]")) {
    button.addEventListener("click", () => setWindow(...button.dataset.window.split(",").map(Number)));
  }

  return {
    step: (slices) => move(0, point[0] + slices),
    centreOn(outlines) {
      const slices = Object.keys(outlines), slice = Number(slices[slices.length >> 1]);
      const ring = outlines[slice].reduce((a, b) => (b.length > a.length ? b : a));
      const mean = (offset) => (2 * ring.reduce((sum, value, i) => sum + (i % 2 === offset ? value : 0), 0)) / ring.length;
      [slice, mean(1), mean(0)].forEach((index, axis) => move(axis, Math.floor(index)));
    },
    show(newScan, newLayers) {
      layers = newLayers;
      if (newScan !== scan) {
        [scan, levels] = [newScan, null];
        planes.forEach(whole);
        $("slice").max = scan.shape[0] - 1;
        scan.shape.forEach((size, axis) => move(axis, size >> 1));
        decode(scan);
      }
      redraw();
    },
  };
})();
