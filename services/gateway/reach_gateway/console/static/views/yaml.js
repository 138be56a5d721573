// Writes a stored document as YAML. Reading it is the gateway's job.

const BARE = /^(?!(?:true|false|null|yes|no|on|off|y|n)$)[\p{L}_][\p{L}\p{N}_.*/-]*$/iu;
const isMapping = (value) => value?.constructor === Object && Object.keys(value).length > 0;

// JSON is YAML too, except for the characters that YAML takes as line ends or forbids.
const scalar = (value) =>
  typeof value === "string" && BARE.test(value)
    ? value
    : JSON.stringify(value).replace(/[\x7f-\x9f\u2028\u2029\ufeff]/g, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);

function lines(mapping) {
  return Object.entries(mapping).flatMap(([key, value]) => {
    if (isMapping(value)) return [`${scalar(key)}:`, ...lines(value).map((line) => `  ${line}`)];
    if (!Array.isArray(value) || !value.length || !value.every(isMapping)) return `${scalar(key)}: ${scalar(value)}`;
    const items = value.flatMap((item) => lines(item).map((line, index) => `${index ? "    " : "  - "}${line}`));
    return [`${scalar(key)}:`, ...items];
  });
}

export const toYaml = (kind, body) => (body ? lines({ [kind]: { name: body.name, ...body } }) : []);
