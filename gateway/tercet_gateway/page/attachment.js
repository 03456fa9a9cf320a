// From a chosen file to a part of a message.

import { Refusal } from "./api.js";
import { count, size } from "./dom.js";

const MAX_BYTES = 400e6; // the base64 of much more does not fit in one of Chromium's strings

// A browser guesses a file's type from its name, and knows neither a camcorder's names nor a download without one.
const VIDEO_STARTS = [
  /^.{4}(ftyp(?!hei|hev|mif|msf|avi)|moov|mdat|wide)/s, // MP4 and MOV, but not HEIC or AVIF
  /^(\x1aE\xdf\xa3|RIFF.{4}AVI |FLV|0&\xb2u|\0\0\x01\xba)/s, // WebM and MKV, AVI, FLV, WMV, MPEG-PS
  /^(?!GIF8)((G.{187}){3}|(.{4}G.{187}){3})/s, // MPEG-TS, bare or with a time before each packet
];

async function isVideo(file) {
  if (/^(image|video)\//.test(file.type)) return file.type.startsWith("video/");
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 1024).arrayBuffer()));
  return VIDEO_STARTS.some((pattern) => pattern.test(start));
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Refusal(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** The file's data URL, and the kind of part that holds it. */
export async function attach(file) {
  if (file.size > MAX_BYTES) {
    throw new Refusal(`${file.name} is too large: it has ${size(file.size)}, and this page can send ${size(MAX_BYTES)} at most.`);
  }
  return { url: await read(file), kind: (await isVideo(file)) ? "video_url" : "image_url" };
}

export const whyLarge = (file) =>
  `${file.name} has ${count(file.size, "byte")}, and is sent as base64, which makes it ${count(4 * Math.ceil(file.size / 3), "byte")}.`;
