// The lowest contrast of any text on the page with what lies behind it, as WCAG defines it.
() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeValue?.trim());
  return Math.min(...[...document.querySelectorAll("body :not(svg *)")].filter(hasText).map((node) => {
    const ratio = luminance(behind(node)) / luminance([getComputedStyle(node).color]);
    return Math.max(ratio, 1 / ratio);
  }));
}
