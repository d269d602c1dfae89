// The drawing pad, for a mouse, a finger or the keyboard.

const KEY_STEP = 6;
const KEY_MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const LEAST_MOVE = 2; // Closer points would only lengthen the address.

// Calls `onStroke` with all the strokes whenever one is finished. Returns a function that sets the strokes.
function setUpPad(onStroke) {
  const canvas = Object.assign(byId("pad"), { width: PAD, height: PAD });
  let strokes = [];
  let pen = [PAD >> 1, PAD >> 1];
  let isDown = false;

  function draw() {
    const pixels = inked(strokes);
    const channels = new Uint8ClampedArray(4 * pixels.length).map((_, index) =>
      index % 4 === 3 ? 255 : 255 * pixels[index >> 2],
    );
    canvas.getContext("2d").putImageData(new ImageData(channels, PAD), 0, 0);
    byId("pen").style.left = percent(pen[0] / PAD);
    byId("pen").style.top = percent(pen[1] / PAD);
  }

  function moveTo(point) {
    pen = point.map((coordinate) => Math.min(PAD - 1, Math.max(0, Math.floor(coordinate))));
    const last = strokes.at(-1)?.at(-1);
    if (isDown && Math.hypot(pen[0] - last[0], pen[1] - last[1]) >= LEAST_MOVE) strokes.at(-1).push(pen);
    draw();
  }

  function press() {
    isDown = true;
    strokes.push([pen]);
    draw();
  }

  function lift() {
    if (!isDown) return;
    isDown = false;
    onStroke(strokes);
  }

  function follow(event) {
    const box = canvas.getBoundingClientRect();
    moveTo([(PAD * (event.clientX - box.left)) / box.width, (PAD * (event.clientY - box.top)) / box.height]);
  }

  canvas.onpointerdown = (event) => {
    if (!event.isPrimary || event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    follow(event);
    press();
  };
  canvas.onpointermove = (event) => {
    if (isDown && event.isPrimary) follow(event);
  };
  canvas.onpointerup = lift;
  canvas.onpointercancel = lift;
  canvas.onblur = lift;
  canvas.onkeydown = (event) => {
    if (event.key in KEY_MOVES && !event.altKey) {
      moveTo(pen.map((coordinate, axis) => coordinate + KEY_STEP * KEY_MOVES[event.key][axis]));
    } else if (event.key === " " || event.key === "Enter") {
      if (!event.repeat) (isDown ? lift : press)();
    } else return;
    event.preventDefault();
  };

  return (shown) => {
    strokes = shown;
    isDown = false;
    draw();
  };
}
