// A form for a JSON Schema. What it has no control for is typed as JSON.

import { field, h, readJson } from "../dom.js";

const text = (value) => (typeof value === "string" ? value : JSON.stringify(value) ?? "");

function control(name, schema, required) {
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : undefined);
  const common = { name, required: required && schema.type !== "string" };
  if (choices) {
    const unset = h("option", { value: "" }, "default" in schema ? `${text(schema.default)} (default)` : "");
    const select = h("select", common, unset, choices.map((choice) => h("option", { value: JSON.stringify(choice) }, text(choice))));
    return [select, () => readJson(select.value, name)];
  }
  const isShort = ["string", "integer", "number"].includes(schema.type);
  const input = h(isShort ? "input" : "textarea", { ...common, placeholder: text(schema.default) || (isShort ? "" : "JSON") });
  if (schema.type !== "string") return [input, () => readJson(input.value, name)];
  if (schema.secret || schema.writeOnly || schema.format === "password") input.type = "password";
  return [input, () => input.value || (required ? "" : undefined)];
}

// Returns the controls, and a function that reads their value.
export function schemaForm(schema, label) {
  const properties = Object.entries(schema?.properties ?? {});
  if (!properties.length) {
    const [input, read] = control(label, { ...schema }, false);
    return [field(label, input), read];
  }
  const controls = properties.map(([name, property]) => {
    const required = schema.required?.includes?.(name) ?? false;
    const [input, read] = control(name, { ...property }, required);
    return { name, read, element: field(required ? `${name} *` : name, input, text(property.description)) };
  });
  const read = () => Object.fromEntries(controls.map(({ name, read }) => [name, read()]));
  return [controls.map(({ element }) => element), read];
}
